"""Finding, reading and checking checkpoints. Importing this package never imports torch."""
