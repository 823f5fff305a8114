"""The journal: everything about a batch that must outlive the replica that runs it."""
