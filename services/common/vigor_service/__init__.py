"""What every server needs: settings, the API key, errors, probes, metrics and logs."""
