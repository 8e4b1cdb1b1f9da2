"""The routes: their wire shapes, and thin translations to and from those."""
