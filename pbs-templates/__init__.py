"""One Jinja job script for each batch system."""
