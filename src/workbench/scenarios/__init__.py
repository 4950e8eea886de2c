"""Each notebook's model, inputs and own figures."""
