from tests.support.places import bucket, gs_server, place, remote, s3_server, server  # noqa: F401
