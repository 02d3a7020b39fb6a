"""The models that Dynamo has discovered, and the choice of one for each request."""
