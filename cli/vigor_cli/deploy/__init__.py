"""Turns a run's config into what the containers of Compose and the chart run."""
