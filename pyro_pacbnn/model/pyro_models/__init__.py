"""Taking a user's own Pyro code as a network or a likelihood."""
