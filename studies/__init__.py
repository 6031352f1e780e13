"""The experiments of the paper and the slides. Run them with `python -m studies`."""

# Each is the module of that name, with "_" for "-".
STUDIES = (
    "settings",
    "depth",
    "prior-scale",
    "priors",
    "binary",
    "classification",
    "ood",
    "abstain",
    "bayes-by-backprop",
    "defaults",
    "uci",
    "table-settings",
    "tables",
    "cnn-settings",
    "logistic",
    "coverage",
    "related-rows",
    "mapie-comparison",
    "unfamiliar",
)
