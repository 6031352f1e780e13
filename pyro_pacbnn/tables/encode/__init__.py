"""What the cells mean: from columns to numbers, fitted on the prior's rows alone."""
