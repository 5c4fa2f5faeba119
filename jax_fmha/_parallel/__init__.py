"""Context parallelism: attention over tokens that are sharded across devices."""
