"""Choose thresholds from validation data and measured stage times."""
