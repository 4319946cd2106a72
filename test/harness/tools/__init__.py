"""Programs that run beside a server in production."""
