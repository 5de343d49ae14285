"""Third-party segmenters: published networks, each of which runs in a separate process, and plug-ins."""
