"""Pure decisions: strategies, selectors, filters and advantages."""
