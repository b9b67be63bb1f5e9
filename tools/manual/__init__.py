"""What MkDocs needs to build the manual: `make docs`."""
