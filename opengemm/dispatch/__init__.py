"""From a user's call to a launch or to an emitted file, and from such a file to a launch."""
