"""What every other part needs: errors, precisions, nested values, signatures, fingerprints, the cache and progress."""
