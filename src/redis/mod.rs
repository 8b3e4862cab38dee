pub mod acl;
pub mod commands;
