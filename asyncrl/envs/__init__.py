"""Every kind of env behind one interface, and their spaces."""
