"""What a call is: frozen descriptions of operands, epilogues, problems and plans. Nothing here runs a product."""
