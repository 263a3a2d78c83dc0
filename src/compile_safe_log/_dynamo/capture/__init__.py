"""A call's arguments, and the program's state, as they are at the call."""
