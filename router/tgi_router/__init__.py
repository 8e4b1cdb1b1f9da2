"""The built-in HTTP router. Its interface is the HTTP API and `python -m tgi_router`; nothing here is for import."""
