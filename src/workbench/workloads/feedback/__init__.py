"""A stream of calls, in which some inputs are outputs of the call before."""
