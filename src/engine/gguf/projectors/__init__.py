"""The kinds of vision tower and projector that an mmproj file may hold."""
