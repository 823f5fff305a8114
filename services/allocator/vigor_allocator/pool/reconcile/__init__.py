"""Makes the engines hold the policy. One replica at a time runs this."""
