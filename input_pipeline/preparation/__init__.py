"""From a data set to shards: splits, crops, writing and the summary."""
