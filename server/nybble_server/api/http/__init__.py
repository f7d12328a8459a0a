"""The web application: routes, authentication, limits, metrics and the chat page."""
