"""From raw data to a certified model, in memory: settings, defaults and recipes."""
