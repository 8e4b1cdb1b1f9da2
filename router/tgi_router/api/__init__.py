"""The routes and their wire shapes."""
