"""The transformers back end: a model that none of our families covers, run more slowly behind the same engine."""
