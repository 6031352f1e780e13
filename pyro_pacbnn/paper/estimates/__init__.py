"""The paper's bounds, which can only be estimated."""
