"""The back ends. Private: `_contract` says what each one provides."""
