"""The staging area as the worker sees it: object layout, manifests and commit records."""
