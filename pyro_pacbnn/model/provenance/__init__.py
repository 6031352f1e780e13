"""What a model has learned, from which examples, and what of that the KL does not pay for.

`past.Provenance` is the object that a `BNN` keeps as `bnn.provenance`.
"""
