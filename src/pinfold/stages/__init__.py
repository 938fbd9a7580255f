"""The work of the `index` and `bundle` stages in dvc.yaml."""
