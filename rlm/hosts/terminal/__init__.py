"""The interactive terminal. `layout` is pure, and `app` binds it to a session."""
