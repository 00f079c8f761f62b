"""The process manager as a service: XML requests on a private socket, carried out by one direct pilot."""
