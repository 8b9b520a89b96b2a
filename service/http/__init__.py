"""HTTP/1.1 for uvicorn, tuned for bodies of a few hundred kilobytes.

uvicorn's own protocol stops reading every 64 KB, copies a body four times and sends a reply in two writes. It also
loses the body of a request that offers an upgrade to HTTP/2, as Java's standard client does.
"""
