"""Fixed functions from inputs to scores, and the rule that turns scores into decisions."""
