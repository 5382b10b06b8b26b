"""A strict reader of bash. It lists the simple commands of a text, and says what it could not understand."""
