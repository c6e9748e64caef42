"""A whole layer of experts, made of routing and grouped products. Dynamo traces these files."""
