"""The staging area as the worker sees it: object layout, manifests, receipts and clean-up."""
