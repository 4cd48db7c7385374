from support.isolation import isolate

isolate()

pytest_plugins = ["support.cli", "support.bucket_fixtures", "support.sshd"]
