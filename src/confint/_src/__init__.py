"""The implementation. Nothing here is public: import from `confint`."""
