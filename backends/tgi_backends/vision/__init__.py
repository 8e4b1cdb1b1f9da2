"""Image files in, features out, through transformers. Only a model that takes images imports these modules."""
