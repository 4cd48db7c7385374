"""What runs on the pod. It imports only the standard library, its pinned packages and `messages`."""
