"""The verifier service. Its public surface is its REST API and flags."""
