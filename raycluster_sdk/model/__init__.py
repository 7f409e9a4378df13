"""The plain values that the Updater and the providers exchange."""
