"""The engines, and the policy that they hold."""
