"""What each device holds, worked out from sizes alone: shards, pipeline stages and memory."""
