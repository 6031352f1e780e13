"""How a user's network is called: its arguments, its modes, and the parts that can run once."""
