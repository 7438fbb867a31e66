"""The replay methods written here: x-DER, FDR and TAMiL."""
