"""Who changed the policy, when and why. Every writer of policy goes through `writing.commit_policy`."""
