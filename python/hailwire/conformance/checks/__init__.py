"""Each check names its clause of docs/protocol.md."""
